BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	location TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('video_18f5b5abcbae97f7f1f683432d6d70d8a268665e5db6bb2f.fae7c1cc.mp4',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5abe214c4f164ade4e300f507e2a77d2862d1a03d8b.source',NULL,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5abe88dd07373995b71118c810872040e4a2a330dc3.58d2d22b.mp4',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5abef9a021e83940434d09582880d5e55ffd39cc2e4.source',NULL,'');
INSERT INTO "stagegraph_files" VALUES('X50EnfVoqRTZ6V5fwStJTeuXkRrirI1r.png',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ac0e826b8b43d97c5500f123ae2c60b68de5153068.122b9095.mp4',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ac2bb31d82b2ce846d721d354547552836917d8dd4.source',NULL,'');
INSERT INTO "stagegraph_files" VALUES('qjyZ3l_w4FOU9ZjXmPSYGVeOTMhukQsQ.png',4102444800.0,'');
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
	kind TEXT DEFAULT 'video' NOT NULL, 
	checkpoint TEXT, 
	server TEXT, 
	address TEXT, 
	runnable_at DOUBLE, 
	PRIMARY KEY (id)
);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5abcbae97f7f1f683432d6d70d8a268665e5db6bb2f','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "sqlite keyed ann", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5abcbae97f7f1f683432d6d70d8a268665e5db6bb2f", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "sqlite keyed ann", "seed": 1, "media_type": "video/mp4", "created_at": 1798543375, "completed_at": 1798543375, "expires_at": 1798629775, "remixed_from_video_id": null, "file_name": "video_18f5b5abcbae97f7f1f683432d6d70d8a268665e5db6bb2f.mp4", "inference_time_s": 0.086, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.3}, "peak_memory_mb": 142.8, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.3}, "peak_memory_mb": 142.8}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5abcbae97f7f1f683432d6d70d8a268665e5db6bb2f.fae7c1cc.mp4',0,1,NULL,1.7985433762580759525e+09,4102444800.0,'video','stand-in',NULL,NULL,1.79854337570265483854e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5abe214c4f164ade4e300f507e2a77d2862d1a03d8b','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "wait sqlite keyed ann", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5abe214c4f164ade4e300f507e2a77d2862d1a03d8b", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait sqlite keyed ann", "seed": 2, "media_type": "video/mp4", "created_at": 1798543376, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5abe214c4f164ade4e300f507e2a77d2862d1a03d8b.source',1800,1,'2abb570e0b1afa169140a0a9c5c24df5',1.79854338228946948052e+09,NULL,'video','stand-in',NULL,NULL,1.79854337604536914825e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5abe88dd07373995b71118c810872040e4a2a330dc3','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "sqlite keyed bob", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5abe88dd07373995b71118c810872040e4a2a330dc3", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "sqlite keyed bob", "seed": 1, "media_type": "video/mp4", "created_at": 1798543376, "completed_at": 1798543376, "expires_at": 1798629776, "remixed_from_video_id": null, "file_name": "video_18f5b5abe88dd07373995b71118c810872040e4a2a330dc3.mp4", "inference_time_s": 0.016, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.4}, "peak_memory_mb": 164.8, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.4}, "peak_memory_mb": 164.8}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5abe88dd07373995b71118c810872040e4a2a330dc3.58d2d22b.mp4',0,1,NULL,1.79854337670763778688e+09,4102444800.0,'video','stand-in',NULL,NULL,1.79854337615396189689e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5abef9a021e83940434d09582880d5e55ffd39cc2e4','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "wait sqlite keyed bob", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5abef9a021e83940434d09582880d5e55ffd39cc2e4", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait sqlite keyed bob", "seed": 2, "media_type": "video/mp4", "created_at": 1798543376, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5abef9a021e83940434d09582880d5e55ffd39cc2e4.source',1800,1,'36cb5974813916c5309c90277799db0d',1.79854338229081606864e+09,NULL,'video','stand-in',NULL,NULL,1.79854337627141976354e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ac0e826b8b43d97c5500f123ae2c60b68de5153068','','stand-in','{"prompt": "sqlite open None", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5ac0e826b8b43d97c5500f123ae2c60b68de5153068", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "sqlite open None", "seed": 1, "media_type": "video/mp4", "created_at": 1798543376, "completed_at": 1798543376, "expires_at": 1798629776, "remixed_from_video_id": null, "file_name": "video_18f5b5ac0e826b8b43d97c5500f123ae2c60b68de5153068.mp4", "inference_time_s": 0.08, "stage_durations": {"core": 0.0008, "vae": 0.0, "queue_wait_ms": 4.0}, "peak_memory_mb": 142.5, "metrics": {"stage_durations": {"core": 0.0008, "vae": 0.0, "queue_wait_ms": 4.0}, "peak_memory_mb": 142.5}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5ac0e826b8b43d97c5500f123ae2c60b68de5153068.122b9095.mp4',0,1,NULL,1.79854337749702382085e+09,4102444800.0,'video','stand-in',NULL,NULL,1.79854337681327080731e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ac2bb31d82b2ce846d721d354547552836917d8dd4','','stand-in','{"prompt": "wait sqlite open None", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5ac2bb31d82b2ce846d721d354547552836917d8dd4", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait sqlite open None", "seed": 2, "media_type": "video/mp4", "created_at": 1798543377, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5ac2bb31d82b2ce846d721d354547552836917d8dd4.source',1800,1,'04b872c596be16078807b3b99cf77a87',1.79854338229419708251e+09,NULL,'video','stand-in',NULL,NULL,1.79854337728139400485e+09);
CREATE TABLE stagegraph_owners (
	id TEXT NOT NULL, 
	name TEXT, 
	key_hash TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "stagegraph_owners" VALUES('65243f411266b12bf9ece616b0c13bc0',NULL,'65243f411266b12bf9ece616b0c13bc0');
INSERT INTO "stagegraph_owners" VALUES('54353c18b3a237e011c99b1f3ffd71c5',NULL,'54353c18b3a237e011c99b1f3ffd71c5');
CREATE TABLE stagegraph_servers (
	id TEXT NOT NULL, 
	address TEXT NOT NULL, 
	checkpoints JSON NOT NULL, 
	PRIMARY KEY (id)
);
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(2);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
COMMIT;
