BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59c59bd6a2e1e29a929a1d9331b251b83fd35736f7d.23fa8b53.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59c69da0360c8efeded63c0635748e9cc4c701d0558.source',NULL);
INSERT INTO "stagegraph_files" VALUES('B-nFJjOUY-Ow3TByHOeczDqNyLMp3XGF.png',4102444800.0);
CREATE TABLE stagegraph_jobs (
	id TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	model TEXT NOT NULL, 
	request JSON NOT NULL, 
	record JSON NOT NULL, 
	file TEXT, 
	source_bytes BIGINT NOT NULL, 
	tries INTEGER NOT NULL, 
	lease TEXT, 
	leased_until DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59c59bd6a2e1e29a929a1d9331b251b83fd35736f7d','cd3db6e787c1dec909a97757ce324abf','other','{"prompt": "elsewhere cy", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "other", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59c59bd6a2e1e29a929a1d9331b251b83fd35736f7d", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "other", "prompt": "elsewhere cy", "seed": 1, "media_type": "video/mp4", "created_at": 1798543309, "completed_at": 1798543309, "expires_at": 1798629709, "remixed_from_video_id": null, "file_name": "video_18f5b59c59bd6a2e1e29a929a1d9331b251b83fd35736f7d.mp4", "inference_time_s": 0.041, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 3.2}, "peak_memory_mb": 137.4, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 3.2}, "peak_memory_mb": 137.4}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59c59bd6a2e1e29a929a1d9331b251b83fd35736f7d.23fa8b53.mp4',0,1,NULL,1.79854330992982363703e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59c69da0360c8efeded63c0635748e9cc4c701d0558','cd3db6e787c1dec909a97757ce324abf','other','{"prompt": "wait elsewhere cy", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "other", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59c69da0360c8efeded63c0635748e9cc4c701d0558", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "other", "prompt": "wait elsewhere cy", "seed": 2, "media_type": "video/mp4", "created_at": 1798543309, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59c69da0360c8efeded63c0635748e9cc4c701d0558.source',1800,1,'e644cae32224c32fedd6474ec6e621b3',1.79854331795083522793e+09,NULL);
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(1);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
COMMIT;
