# serve deploy deploy/serve.yaml
# After a change, `python deploy/generate.py` copies it into rayservice.yaml.
proxy_location: HeadOnly
http_options: {host: 127.0.0.1, port: 8000} # to listen on 0.0.0.0, first set STAGEGRAPH_API_KEYS
applications:
  - name: stagegraph
    import_path: graph:app
    args:
      config: glm_image
      ingress_replicas: 2
      stages: # each sets num_gpus, since the builder runs before any GPU node exists
        ar:
          num_gpus: 1
          autoscaling_config: {min_replicas: 1, max_replicas: 2}
        dit:
          num_gpus: 1
          autoscaling_config: {min_replicas: 1, max_replicas: 12, target_backlog_s: 30}
        vae:
          num_gpus: 1
          autoscaling_config: {min_replicas: 1, max_replicas: 2}
