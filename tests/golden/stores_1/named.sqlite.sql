BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59ca49b143889dce515116383e1a443713bab556a7b.54aeb0ee.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59cce5a1f79bd162eef66963cae04e0b0621c5e7c1a.source',NULL);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59cdc244a3827f3e8fab350b9c43c58c288eb265fc8.b089f225.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59ceb78e30c6c2acd813b3a1e6fe0cd1bc7856ee286.source',NULL);
INSERT INTO "stagegraph_files" VALUES('gVS1qIyF4d-7kkEvl65GqOvvqm2t-9lU.png',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59d36b2aaa6053d2fec269ce15c37326588ecd066da.b3ede643.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f5b59d49bcbded5b78c90e8261361dbb14f7eb620a09a6.source',NULL);
INSERT INTO "stagegraph_files" VALUES('2T6ETREWrS_0Op9l-UsVhPNvncJNI4-e.png',4102444800.0);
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
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59ca49b143889dce515116383e1a443713bab556a7b','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "sqlite keyed ann", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59ca49b143889dce515116383e1a443713bab556a7b", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "sqlite keyed ann", "seed": 1, "media_type": "video/mp4", "created_at": 1798543310, "completed_at": 1798543310, "expires_at": 1798629710, "remixed_from_video_id": null, "file_name": "video_18f5b59ca49b143889dce515116383e1a443713bab556a7b.mp4", "inference_time_s": 0.123, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 16.9}, "peak_memory_mb": 137.2, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 16.9}, "peak_memory_mb": 137.2}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59ca49b143889dce515116383e1a443713bab556a7b.54aeb0ee.mp4',0,1,NULL,1.79854331145743536954e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59cce5a1f79bd162eef66963cae04e0b0621c5e7c1a','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "wait sqlite keyed ann", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59cce5a1f79bd162eef66963cae04e0b0621c5e7c1a", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait sqlite keyed ann", "seed": 2, "media_type": "video/mp4", "created_at": 1798543311, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59cce5a1f79bd162eef66963cae04e0b0621c5e7c1a.source',1800,1,'9570e309343a95883c84bd4ba6190dd5',1.79854331783915734289e+09,NULL);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59cdc244a3827f3e8fab350b9c43c58c288eb265fc8','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "sqlite keyed bob", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59cdc244a3827f3e8fab350b9c43c58c288eb265fc8", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "sqlite keyed bob", "seed": 1, "media_type": "video/mp4", "created_at": 1798543311, "completed_at": 1798543311, "expires_at": 1798629711, "remixed_from_video_id": null, "file_name": "video_18f5b59cdc244a3827f3e8fab350b9c43c58c288eb265fc8.mp4", "inference_time_s": 0.032, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.2}, "peak_memory_mb": 158.8, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.2}, "peak_memory_mb": 158.8}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59cdc244a3827f3e8fab350b9c43c58c288eb265fc8.b089f225.mp4',0,1,NULL,1.79854331212753629689e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59ceb78e30c6c2acd813b3a1e6fe0cd1bc7856ee286','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "wait sqlite keyed bob", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59ceb78e30c6c2acd813b3a1e6fe0cd1bc7856ee286", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait sqlite keyed bob", "seed": 2, "media_type": "video/mp4", "created_at": 1798543311, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59ceb78e30c6c2acd813b3a1e6fe0cd1bc7856ee286.source',1800,1,'5f3dca425b06243dbb7b8f2f7f65be2d',1.7985433178811495304e+09,NULL);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59d36b2aaa6053d2fec269ce15c37326588ecd066da','','stand-in','{"prompt": "sqlite open None", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b59d36b2aaa6053d2fec269ce15c37326588ecd066da", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "sqlite open None", "seed": 1, "media_type": "video/mp4", "created_at": 1798543313, "completed_at": 1798543313, "expires_at": 1798629713, "remixed_from_video_id": null, "file_name": "video_18f5b59d36b2aaa6053d2fec269ce15c37326588ecd066da.mp4", "inference_time_s": 0.054, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 1.3}, "peak_memory_mb": 136.9, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 1.3}, "peak_memory_mb": 136.9}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b59d36b2aaa6053d2fec269ce15c37326588ecd066da.b3ede643.mp4',0,1,NULL,1.79854331364621710777e+09,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b59d49bcbded5b78c90e8261361dbb14f7eb620a09a6','','stand-in','{"prompt": "wait sqlite open None", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b59d49bcbded5b78c90e8261361dbb14f7eb620a09a6", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait sqlite open None", "seed": 2, "media_type": "video/mp4", "created_at": 1798543313, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b59d49bcbded5b78c90e8261361dbb14f7eb620a09a6.source',1800,1,'0f08634e411d5225b4a08944b8b2ce37',1.79854331783892416951e+09,NULL);
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(1);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
COMMIT;
