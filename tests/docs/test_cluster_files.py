"""The RayService, cluster.yaml and the Dockerfile, against the rules that KubeRay 1.7, Ray and Docker apply.

Ray's rules are applied by Ray's own code. KubeRay's are restated here, each with the file of its operator that has it.
"""

import fnmatch
import json
import re
import shlex
import subprocess
from types import SimpleNamespace

import pytest
import yaml
from ray.autoscaler._private import docker, util
from ray.autoscaler._private.aws import config as aws
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.scripts.scripts import start as ray_start
from ray.serve._private.constants import PROXY_MIN_DRAINING_PERIOD_S

from graph.config.load import load_config
from graph.ingress import build
from stagegraph.__main__ import parse
from tests.support.paths import ROOT
from tests.support.servers import sleeping_stages

POLICY, *CLAIMS, SERVICE = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
CLUSTER = SERVICE["spec"]["rayClusterConfig"]
GROUPS = {"head": CLUSTER["headGroupSpec"]} | {group["groupName"]: group for group in CLUSTER["workerGroupSpecs"]}
SERVE = yaml.safe_load(SERVICE["spec"]["serveConfigV2"])
ARGS = SERVE["applications"][0]["args"]
DOCKERFILE = [
    line.split(maxsplit=1) for line in re.findall(r"^[A-Z]+ (?:.*\\\n)*.*", (ROOT / "Dockerfile").read_text(), re.M)
]


def pod(group):
    return GROUPS[group]["template"]["spec"]


def container(group):
    return pod(group)["containers"][0]


def variables(group):
    return {each["name"]: each for each in container(group)["env"]}


def ports(group):
    return {port["name"]: port["containerPort"] for port in container(group)["ports"]}


def instructions(kind):
    return [rest for name, rest in DOCKERFILE if name == kind]


def image_environment():
    return dict(pair.split("=", 1) for line in instructions("ENV") for pair in line.split())


def start_options(command):
    return ray_start.make_context("start", shlex.split(command)).params


def admits(labels, namespace, port):
    """Whether the NetworkPolicy, in the namespace `default`, lets in a pod of this namespace."""

    def selects(selector, own):
        return selector.get("matchLabels", {}).items() <= own.items()

    def is_peer(peer):
        name = "kubernetes.io/metadata.name"
        spaces = peer.get("namespaceSelector", {"matchLabels": {name: "default"}})
        return selects(spaces, {name: namespace}) and selects(peer.get("podSelector", {}), labels)

    rules = (rule for rule in POLICY["spec"]["ingress"] if "ports" not in rule or {"port": port} in rule["ports"])
    return any("from" not in rule or any(map(is_peer, rule["from"])) for rule in rules)


class TestRayService:
    def test_the_head_names_each_port_that_the_operator_and_the_workers_need(self):
        """common/service.go adds its default ports only to a head that names none; utils/util.go wants `dashboard`."""
        expected = {"gcs-server": 6379, "dashboard": 8265, "serve": SERVE["http_options"]["port"]}
        assert ports("head").items() >= expected.items()

    @pytest.mark.parametrize("namespace", ["default", "ray-system", "kuberay-system"])
    def test_the_operator_reaches_the_dashboard_from_any_namespace_and_strangers_reach_only_the_api(self, namespace):
        operator = {"app.kubernetes.io/component": "kuberay-operator"}  # from its Helm chart and its kustomization
        assert [admits(operator, namespace, port) for port in (8265, 6379)] == [True, False]
        assert [admits({"app": "shop"}, namespace, port) for port in (8000, 8265, 6379)] == [True, False, False]
        assert admits(GROUPS["gpu"]["template"]["metadata"]["labels"], namespace, 6379) == (namespace == "default")

    def test_it_passes_the_operators_validation(self):
        """utils/validation.go."""
        assert tuple(map(int, CLUSTER["rayVersion"].split("."))) >= (2, 52), "token authentication needs it"
        assert not CLUSTER["authOptions"].get("enableK8sTokenAuth")
        assert variables("head").keys().isdisjoint({"REDIS_PASSWORD", "RAY_REDIS_ADDRESS", "RAY_ENABLE_AUTOSCALER_V2"})
        for name, group in GROUPS.items():
            assert pod(name).get("restartPolicy", "Never") == "Never"
            assert not {"command", "args"} & container(name).keys(), "they would run before ray start, or replace it"
            assert 0 <= group.get("minReplicas", 0) <= group.get("replicas", 0) <= group.get("maxReplicas", 0)

    def test_ray_start_and_the_autoscaler_read_the_same_resources_which_hold_every_replica(self):
        resource = {"metadata": {"name": "stagegraph", "namespace": "default"}, "spec": CLUSTER}
        types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
        for name, group in GROUPS.items():  # common/pod.go writes them into a shell command, unquoted
            options = start_options(" ".join(f"--{key}={value}" for key, value in group["rayStartParams"].items()))
            assert json.loads(options["resources"]) == ({ARGS["ingress_resource"]: 1} if name == "ingress" else {})
        assert types["ingress"]["resources"][ARGS["ingress_resource"]] == 1
        assert types["ingress"]["min_workers"] == ARGS["ingress_replicas"] < types["ingress"]["max_workers"]
        assert types["gpu"]["resources"]["GPU"] == 1

    def test_the_service_has_pods_that_become_ready(self):
        """The head is left out of it, so each worker needs a proxy that listens on its pod's address."""
        assert (SERVE["proxy_location"], SERVE["http_options"]["host"]) == ("EveryNode", "0.0.0.0")
        probe = container("ingress")["readinessProbe"]["httpGet"]
        assert probe == {"path": "/-/healthz", "port": SERVE["http_options"]["port"]}
        assert container("head")["readinessProbe"]["httpGet"]["port"] != probe["port"], "Serve starts after it is ready"

    def test_only_gpu_pods_tolerate_the_taint_of_gpu_nodes(self):
        tolerated = {name: [each["key"] for each in pod(name).get("tolerations", ())] for name in GROUPS}
        assert tolerated == {"head": [], "ingress": [], "gpu": ["nvidia.com/gpu"]}

    @pytest.mark.parametrize("group", GROUPS)
    def test_each_pod_gets_the_hub_token_if_there_is_one_and_the_shared_folders(self, group):
        """Serve builds the application on any node, and each stage fetches its own weights."""
        assert variables(group)["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"] is True
        manual = (ROOT / "docs/operations/cluster.md").read_text()
        for variable in filter(lambda each: "valueFrom" in each, variables(group).values()):
            assert f"--from-literal={variable['valueFrom']['secretKeyRef']['key']}=" in manual
        claims = {each["name"]: each["persistentVolumeClaim"]["claimName"] for each in pod(group)["volumes"]}
        shared = {each["metadata"]["name"] for each in CLAIMS if each["spec"]["accessModes"] == ["ReadWriteMany"]}
        mounts = tuple(each["mountPath"] for each in container(group)["volumeMounts"] if claims[each["name"]] in shared)
        caches = image_environment()["HF_HOME"], image_environment()["XDG_CACHE_HOME"]
        folders = *caches, ARGS["results_store"], ARGS["voices_dir"]
        assert all(folder.startswith(mounts) for folder in folders)

    @pytest.mark.parametrize("group", GROUPS)
    def test_a_deleted_pod_drains_for_longer_than_any_replica_needs_and_is_not_killed_first(self, group):
        """Serve stops a replica at the drain's deadline less its own timeout, even if no replacement is up."""
        drain_s = float(variables(group)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]["value"])
        ingress = build(load_config(ARGS), sleeping_stages.served())._bound_deployment
        stages = next(each for each in ingress.init_args if isinstance(each, dict)).values()
        deployments = [ingress, *(stage._bound_deployment for stage in stages)]
        timeouts = [each._deployment_config.graceful_shutdown_timeout_s for each in deployments]
        assert len(timeouts) == 4
        assert max(timeouts) + PROXY_MIN_DRAINING_PERIOD_S < drain_s < pod(group)["terminationGracePeriodSeconds"]
        assert SERVICE["spec"]["rayClusterDeletionDelaySeconds"] >= max(timeouts)


class TestLauncher:
    @pytest.fixture
    def config(self, monkeypatch):
        monkeypatch.chdir(ROOT)
        return util.prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))

    def test_only_workers_ask_docker_for_gpus(self, config):
        """The launcher adds only --runtime=nvidia, and Docker refuses --gpus on a machine with none."""
        own = config["docker"]
        for role, expected in (("head", False), ("worker", True)):
            options = own["run_options"] + own.get(f"{role}_run_options", [])
            command = docker.docker_start_cmds("ubuntu", own["image"], {}, "name", options, "name", "/root", "docker")
            assert (" --gpus all " in command) == expected

    def test_no_node_gets_rays_default_ami_whose_driver_is_too_old(self, config):
        aws._check_ami(config)
        images = {each["node_config"]["ImageId"] for each in config["available_node_types"].values()}
        assert images.isdisjoint(aws.DEFAULT_AMI.values())

    def test_nothing_is_installed_over_the_image(self, config):
        assert config["head_setup_commands"] == config["worker_setup_commands"] == []

    def test_ray_up_deploys_the_local_serve_config_and_not_the_images_copy(self, config):
        folder, _, name = config["head_start_ray_commands"][-1].removeprefix("serve deploy ").rpartition("/")
        assert (ROOT / config["file_mounts"][folder] / name).samefile(ROOT / "deploy/serve.yaml")

    @pytest.mark.parametrize("role", ["head", "worker"])
    @pytest.mark.parametrize("secrets", [None, "HF_TOKEN=hf_1\nSTAGEGRAPH_DATABASE='postgresql://h/d?a=1&b=2'\n"])
    def test_secrets_reach_ray_on_every_node_and_need_not_exist(self, config, role, secrets, tmp_path):
        if secrets:
            (tmp_path / "secrets.env").write_text(secrets)
        [command] = (each for each in config[f"{role}_start_ray_commands"] if "ray start" in each)
        stand_in = 'ray() { /usr/bin/printenv HF_TOKEN STAGEGRAPH_DATABASE; echo "${*:2}"; }; '
        script = stand_in + command.replace("/app/deploy", str(tmp_path))
        environment = {"PATH": str(tmp_path), "RAY_HEAD_IP": "head"}
        *values, flags = subprocess.check_output(["/bin/bash", "-c", script], env=environment, text=True).splitlines()
        assert values == (["hf_1", "postgresql://h/d?a=1&b=2"] if secrets else [])
        options = SimpleNamespace(**start_options(flags))
        # The launcher exports RAY_USAGE_STATS_ENABLED=1 on the head, over the image's 0.
        assert (options.head and options.disable_usage_stats) if role == "head" else options.address == "head:6379"


class TestImage:
    def test_its_command_listens_where_a_published_port_arrives(self):
        program, *words = json.loads(instructions("CMD")[-1])
        assert program == "stagegraph"
        name, args = parse(words)
        assert (name, args.host, [str(args.port)]) == ("serve", "0.0.0.0", instructions("EXPOSE"))

    def test_kuberay_and_the_launcher_can_run_their_own_commands_in_it(self):
        assert not instructions("ENTRYPOINT"), "the launcher passes `bash` as the command"
        installed = " ".join(instructions("RUN")).split()
        assert {"rsync", "openssh-client", "boto3", "g++"} <= set(installed)

    def test_it_finds_gkes_driver_and_shows_no_gpu_to_a_pod_that_asked_for_none(self):
        assert "/usr/local/nvidia/lib64" in image_environment()["LD_LIBRARY_PATH"].split(":")
        assert "NVIDIA_VISIBLE_DEVICES" not in image_environment()

    def test_the_build_gets_all_that_it_copies_and_no_secrets(self):
        rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
        kept = [rule[1:] for rule in rules if rule.startswith("!")]
        sources = [source for line in instructions("COPY") for source in line.split()[:-1]]
        assert (rules[0], sorted(sources)) == ("*", sorted(kept))
        assert all(any(ROOT.glob(source)) for source in sources)
        assert not any(fnmatch.fnmatch(name, rule) for rule in kept for name in ("deploy", "deploy/secrets.env"))
