CREATE TABLE stagegraph_files (
    name text NOT NULL,
    expires_at double precision,
    location text
);
CREATE TABLE stagegraph_jobs (
    id text NOT NULL,
    owner text NOT NULL,
    model text NOT NULL,
    request json NOT NULL,
    record json NOT NULL,
    file text,
    source_bytes bigint NOT NULL,
    tries integer NOT NULL,
    lease text,
    leased_until double precision NOT NULL,
    expires_at double precision,
    kind text DEFAULT 'video'::text NOT NULL,
    checkpoint text,
    server text,
    address text,
    runnable_at double precision
);
CREATE TABLE stagegraph_owners (
    id text NOT NULL,
    name text,
    key_hash text
);
CREATE TABLE stagegraph_servers (
    id text NOT NULL,
    address text NOT NULL,
    checkpoints json NOT NULL
);
CREATE TABLE stagegraph_version (
    version integer NOT NULL
);
INSERT INTO stagegraph_files VALUES ('video_18f5b5ac95ec682451a6d985e40295be9a050bcd2e8a00d9.source', NULL, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('video_18f5b5acaf1eb0ce0726f7019902e9557f6aab0e7a4e542d.source', NULL, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('video_18f5b5ad27c7cb61e4371308022b3630b9932f09506b7928.source', NULL, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('video_18f5b5ac789d6bf0c5f234a82f50c9e5606ba23ce7f9246b.d9513c74.mp4', 4102444800, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('video_18f5b5aca2e8da06034f169b4467e4ca42e2f0ca1556cb21.6a5263d4.mp4', 4102444800, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('n7bgMqBk17Kbe7D9OmDskcjdmcz-HFmg.png', 4102444800, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('video_18f5b5ad0a2a11497588596be9fad37007da80c5e15af6db.77404d27.mp4', 4102444800, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_files VALUES ('KxBELSGxb1VDOQXIpGqtFA1R5cLYChhS.png', 4102444800, '/tmp/stagegraph-sample/results');
INSERT INTO stagegraph_jobs VALUES ('video_18f5b5ac95ec682451a6d985e40295be9a050bcd2e8a00d9', '65243f411266b12bf9ece616b0c13bc0', 'stand-in', '{"prompt": "wait postgres keyed ann", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}', '{"id": "video_18f5b5ac95ec682451a6d985e40295be9a050bcd2e8a00d9", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait postgres keyed ann", "seed": 2, "media_type": "video/mp4", "created_at": 1798543379, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}', 'video_18f5b5ac95ec682451a6d985e40295be9a050bcd2e8a00d9.source', 1800, 1, '3cf47f26b87239e02dc31114a53203e8', 1798543382.128754, NULL, 'video', 'stand-in', NULL, NULL, 1798543379.0717773);
INSERT INTO stagegraph_jobs VALUES ('video_18f5b5aca2e8da06034f169b4467e4ca42e2f0ca1556cb21', '54353c18b3a237e011c99b1f3ffd71c5', 'stand-in', '{"prompt": "postgres keyed bob", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}', '{"id": "video_18f5b5aca2e8da06034f169b4467e4ca42e2f0ca1556cb21", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "postgres keyed bob", "seed": 1, "media_type": "video/mp4", "created_at": 1798543379, "completed_at": 1798543379, "expires_at": 1798629779, "remixed_from_video_id": null, "file_name": "video_18f5b5aca2e8da06034f169b4467e4ca42e2f0ca1556cb21.mp4", "inference_time_s": 0.027, "stage_durations": {"core": 0.0008, "vae": 0.0, "queue_wait_ms": 0.2}, "peak_memory_mb": 175.3, "metrics": {"stage_durations": {"core": 0.0008, "vae": 0.0, "queue_wait_ms": 0.2}, "peak_memory_mb": 175.3}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}', 'video_18f5b5aca2e8da06034f169b4467e4ca42e2f0ca1556cb21.6a5263d4.mp4', 0, 1, NULL, 1798543379.858034, 4102444800, 'video', 'stand-in', NULL, NULL, 1798543379.2869835);
INSERT INTO stagegraph_jobs VALUES ('video_18f5b5ad27c7cb61e4371308022b3630b9932f09506b7928', '', 'stand-in', '{"prompt": "wait postgres open None", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}', '{"id": "video_18f5b5ad27c7cb61e4371308022b3630b9932f09506b7928", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait postgres open None", "seed": 2, "media_type": "video/mp4", "created_at": 1798543381, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}', 'video_18f5b5ad27c7cb61e4371308022b3630b9932f09506b7928.source', 1800, 1, '62738fa75d8e9b2ea4ea2439a0f893d3', 1798543382.128754, NULL, 'video', 'stand-in', NULL, NULL, 1798543381.517264);
INSERT INTO stagegraph_jobs VALUES ('video_18f5b5ac789d6bf0c5f234a82f50c9e5606ba23ce7f9246b', '65243f411266b12bf9ece616b0c13bc0', 'stand-in', '{"prompt": "postgres keyed ann", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}', '{"id": "video_18f5b5ac789d6bf0c5f234a82f50c9e5606ba23ce7f9246b", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "postgres keyed ann", "seed": 1, "media_type": "video/mp4", "created_at": 1798543378, "completed_at": 1798543378, "expires_at": 1798629778, "remixed_from_video_id": null, "file_name": "video_18f5b5ac789d6bf0c5f234a82f50c9e5606ba23ce7f9246b.mp4", "inference_time_s": 0.071, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 6.7}, "peak_memory_mb": 154.1, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 6.7}, "peak_memory_mb": 154.1}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}', 'video_18f5b5ac789d6bf0c5f234a82f50c9e5606ba23ce7f9246b.d9513c74.mp4', 0, 1, NULL, 1798543379.196611, 4102444800, 'video', 'stand-in', NULL, NULL, 1798543378.604276);
INSERT INTO stagegraph_jobs VALUES ('video_18f5b5acaf1eb0ce0726f7019902e9557f6aab0e7a4e542d', '54353c18b3a237e011c99b1f3ffd71c5', 'stand-in', '{"prompt": "wait postgres keyed bob", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}', '{"id": "video_18f5b5acaf1eb0ce0726f7019902e9557f6aab0e7a4e542d", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait postgres keyed bob", "seed": 2, "media_type": "video/mp4", "created_at": 1798543379, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}', 'video_18f5b5acaf1eb0ce0726f7019902e9557f6aab0e7a4e542d.source', 1800, 1, '066dc6404b563e7c65d67b92634addf5', 1798543382.128754, NULL, 'video', 'stand-in', NULL, NULL, 1798543379.4991772);
INSERT INTO stagegraph_jobs VALUES ('video_18f5b5ad0a2a11497588596be9fad37007da80c5e15af6db', '', 'stand-in', '{"prompt": "postgres open None", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}', '{"id": "video_18f5b5ad0a2a11497588596be9fad37007da80c5e15af6db", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "postgres open None", "seed": 1, "media_type": "video/mp4", "created_at": 1798543381, "completed_at": 1798543381, "expires_at": 1798629781, "remixed_from_video_id": null, "file_name": "video_18f5b5ad0a2a11497588596be9fad37007da80c5e15af6db.mp4", "inference_time_s": 0.033, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 9.5}, "peak_memory_mb": 176.4, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 9.5}, "peak_memory_mb": 176.4}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}', 'video_18f5b5ad0a2a11497588596be9fad37007da80c5e15af6db.77404d27.mp4', 0, 1, NULL, 1798543381.642975, 4102444800, 'video', 'stand-in', NULL, NULL, 1798543381.0430038);
INSERT INTO stagegraph_owners VALUES ('65243f411266b12bf9ece616b0c13bc0', NULL, '65243f411266b12bf9ece616b0c13bc0');
INSERT INTO stagegraph_owners VALUES ('54353c18b3a237e011c99b1f3ffd71c5', NULL, '54353c18b3a237e011c99b1f3ffd71c5');
INSERT INTO stagegraph_version VALUES (2);
ALTER TABLE ONLY stagegraph_files
    ADD CONSTRAINT stagegraph_files_pkey PRIMARY KEY (name);
ALTER TABLE ONLY stagegraph_jobs
    ADD CONSTRAINT stagegraph_jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY stagegraph_owners
    ADD CONSTRAINT stagegraph_owners_pkey PRIMARY KEY (id);
ALTER TABLE ONLY stagegraph_servers
    ADD CONSTRAINT stagegraph_servers_pkey PRIMARY KEY (id);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files USING btree (expires_at);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs USING btree (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs USING btree (owner, id);
