BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59bcc17c11f0c03e257097f5f16b8dee3609ebdf4e5.1e8dc0a8.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59bdb2621afdc748dffd09bd1b3de9583f28b195957.source',NULL);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59be2ccc83d196a3143edef62643a3277a24f6ab03d.ebdf625d.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59bed43659b7130af63d10fe9d4c886a2f2003b4563.source',NULL);
INSERT INTO "stagegraph_files" VALUES('O5M8Fj2uIRZlLfIdu2RzXHwaUl3PML1b.png',4102444800.0);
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
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59bcc17c11f0c03e257097f5f16b8dee3609ebdf4e5','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "keyed ann", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59bcc17c11f0c03e257097f5f16b8dee3609ebdf4e5", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "keyed ann", "seed": 1, "media_type": "video/mp4", "created_at": 1798543306, "completed_at": 1798543307, "expires_at": 1798629707, "remixed_from_video_id": null, "file_name": "video_18f5b59bcc17c11f0c03e257097f5f16b8dee3609ebdf4e5.mp4", "inference_time_s": 0.039, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 1.8}, "peak_memory_mb": 137.4, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 1.8}, "peak_memory_mb": 137.4}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59bcc17c11f0c03e257097f5f16b8dee3609ebdf4e5.1e8dc0a8.mp4',0,1,NULL,1.79854330755121684078e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59bdb2621afdc748dffd09bd1b3de9583f28b195957','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "wait keyed ann", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59bdb2621afdc748dffd09bd1b3de9583f28b195957", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait keyed ann", "seed": 2, "media_type": "video/mp4", "created_at": 1798543307, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59bdb2621afdc748dffd09bd1b3de9583f28b195957.source',1800,1,'3d52bbb04c041a13860da3c7c842b006',1.79854331795389556884e+09,NULL);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59be2ccc83d196a3143edef62643a3277a24f6ab03d','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "keyed bob", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59be2ccc83d196a3143edef62643a3277a24f6ab03d", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "keyed bob", "seed": 1, "media_type": "video/mp4", "created_at": 1798543307, "completed_at": 1798543307, "expires_at": 1798629707, "remixed_from_video_id": null, "file_name": "video_18f5b59be2ccc83d196a3143edef62643a3277a24f6ab03d.mp4", "inference_time_s": 0.017, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 7.9}, "peak_memory_mb": 158.6, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 7.9}, "peak_memory_mb": 158.6}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59be2ccc83d196a3143edef62643a3277a24f6ab03d.ebdf625d.mp4',0,1,NULL,1.79854330792991280556e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59bed43659b7130af63d10fe9d4c886a2f2003b4563','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "wait keyed bob", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59bed43659b7130af63d10fe9d4c886a2f2003b4563", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait keyed bob", "seed": 2, "media_type": "video/mp4", "created_at": 1798543307, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59bed43659b7130af63d10fe9d4c886a2f2003b4563.source',1800,1,'844add8af0dd686e33ef4a6f87e40c94',1.79854331795455121998e+09,NULL);
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(1);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
COMMIT;
