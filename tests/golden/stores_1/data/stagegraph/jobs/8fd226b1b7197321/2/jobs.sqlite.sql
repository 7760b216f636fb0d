BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59c173db014f1baf23e24c9af47f6cd09f845485beb.212e3edf.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59c27f7097820ac0abb631985cc52f78e035b9add0c.source',NULL);
INSERT INTO "stagegraph_files" VALUES('zbARRtcmva8SFA6PJh8drumusJsRn32W.png',4102444800.0);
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
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59c173db014f1baf23e24c9af47f6cd09f845485beb','','stand-in','{"prompt": "open None", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59c173db014f1baf23e24c9af47f6cd09f845485beb", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "open None", "seed": 1, "media_type": "video/mp4", "created_at": 1798543308, "completed_at": 1798543308, "expires_at": 1798629708, "remixed_from_video_id": null, "file_name": "video_18f5b59c173db014f1baf23e24c9af47f6cd09f845485beb.mp4", "inference_time_s": 0.045, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 3.6}, "peak_memory_mb": 137.1, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 3.6}, "peak_memory_mb": 137.1}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59c173db014f1baf23e24c9af47f6cd09f845485beb.212e3edf.mp4',0,1,NULL,1.79854330880244040486e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59c27f7097820ac0abb631985cc52f78e035b9add0c','','stand-in','{"prompt": "wait open None", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59c27f7097820ac0abb631985cc52f78e035b9add0c", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait open None", "seed": 2, "media_type": "video/mp4", "created_at": 1798543308, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59c27f7097820ac0abb631985cc52f78e035b9add0c.source',1800,1,'8614480afd8f7f1dd267e13507c5a18e',1.79854331795597696306e+09,NULL);
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(1);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
COMMIT;
