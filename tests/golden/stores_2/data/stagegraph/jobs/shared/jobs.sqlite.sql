BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	location TEXT, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('JJspQtw3YsdwER9GL9VBRyQwyNI7ga_4.png',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab1bf8af8ef9cae87d3a320a6420376a31f01385ea.b33ecf25.mp4',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab3798a662d79116c3e77632466591e067cd3b026c.source',NULL,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab403dde94bad2c6c6e7e5e51dfe7870f3b855ef23.d8b5447f.mp4',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab48e927542d1e3a7dde14b4f56e4ce16e2747d28d.source',NULL,'');
INSERT INTO "stagegraph_files" VALUES('F2bzkAygTm_ClXn2xTlCJGhmrNtNV0Dz.png',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab63ba08f1d2f00a74bb431f531bc9a82850d8a2e8.547f81de.mp4',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab769f138c469933afce15cffc2a8c3e1ac72f4435.source',NULL,'');
INSERT INTO "stagegraph_files" VALUES('utNcFnVq83NaTPbDcdtdwjAOr1X2VzWU.png',4102444800.0,'');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5ab93eb5e927588ba41cb5e339b66772ae109cfa4c0.b808c46f.mp4',4102444800.0,'/tmp/stagegraph-sample/results');
INSERT INTO "stagegraph_files" VALUES('video_18f5b5aba7513e2a4419a904be4445b4f9a2f70ed8b179a7.source',NULL,'/tmp/stagegraph-sample/results');
INSERT INTO "stagegraph_files" VALUES('ef7ddRALkV3occIDSG5hVAlTPTOYulMC.png',4102444800.0,'/tmp/stagegraph-sample/results');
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
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab1bf8af8ef9cae87d3a320a6420376a31f01385ea','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "keyed ann", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5ab1bf8af8ef9cae87d3a320a6420376a31f01385ea", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "keyed ann", "seed": 1, "media_type": "video/mp4", "created_at": 1798543372, "completed_at": 1798543372, "expires_at": 1798629772, "remixed_from_video_id": null, "file_name": "video_18f5b5ab1bf8af8ef9cae87d3a320a6420376a31f01385ea.mp4", "inference_time_s": 0.067, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.7}, "peak_memory_mb": 143.2, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.7}, "peak_memory_mb": 143.2}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5ab1bf8af8ef9cae87d3a320a6420376a31f01385ea.b33ecf25.mp4',0,1,NULL,1.7985433734374339581e+09,4102444800.0,'video','stand-in','d79c39fc4edc46f7b425a2a4504df794','45781',1.79854337275140452388e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab3798a662d79116c3e77632466591e067cd3b026c','65243f411266b12bf9ece616b0c13bc0','stand-in','{"prompt": "wait keyed ann", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5ab3798a662d79116c3e77632466591e067cd3b026c", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait keyed ann", "seed": 2, "media_type": "video/mp4", "created_at": 1798543373, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5ab3798a662d79116c3e77632466591e067cd3b026c.source',1800,1,'6c736566a433225e8fa577569620bfe2',1.79854338240948915476e+09,NULL,'video','stand-in','d79c39fc4edc46f7b425a2a4504df794','45781',1.79854337320187640187e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab403dde94bad2c6c6e7e5e51dfe7870f3b855ef23','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "keyed bob", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5ab403dde94bad2c6c6e7e5e51dfe7870f3b855ef23", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "keyed bob", "seed": 1, "media_type": "video/mp4", "created_at": 1798543373, "completed_at": 1798543373, "expires_at": 1798629773, "remixed_from_video_id": null, "file_name": "video_18f5b5ab403dde94bad2c6c6e7e5e51dfe7870f3b855ef23.mp4", "inference_time_s": 0.017, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.2}, "peak_memory_mb": 165.1, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 0.2}, "peak_memory_mb": 165.1}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5ab403dde94bad2c6c6e7e5e51dfe7870f3b855ef23.d8b5447f.mp4',0,1,NULL,1.7985433738821442127e+09,4102444800.0,'video','stand-in','d79c39fc4edc46f7b425a2a4504df794','45781',1.79854337333249020575e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab48e927542d1e3a7dde14b4f56e4ce16e2747d28d','54353c18b3a237e011c99b1f3ffd71c5','stand-in','{"prompt": "wait keyed bob", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5ab48e927542d1e3a7dde14b4f56e4ce16e2747d28d", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait keyed bob", "seed": 2, "media_type": "video/mp4", "created_at": 1798543373, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5ab48e927542d1e3a7dde14b4f56e4ce16e2747d28d.source',1800,1,'0d99517a9e8d459c9239e32f99fdea7e',1.79854338243095159531e+09,NULL,'video','stand-in','d79c39fc4edc46f7b425a2a4504df794','45781',1.79854337347757768628e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab63ba08f1d2f00a74bb431f531bc9a82850d8a2e8','','stand-in','{"prompt": "open None", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5ab63ba08f1d2f00a74bb431f531bc9a82850d8a2e8", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "stand-in", "prompt": "open None", "seed": 1, "media_type": "video/mp4", "created_at": 1798543373, "completed_at": 1798543374, "expires_at": 1798629774, "remixed_from_video_id": null, "file_name": "video_18f5b5ab63ba08f1d2f00a74bb431f531bc9a82850d8a2e8.mp4", "inference_time_s": 0.044, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 3.4}, "peak_memory_mb": 142.7, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 3.4}, "peak_memory_mb": 142.7}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5ab63ba08f1d2f00a74bb431f531bc9a82850d8a2e8.547f81de.mp4',0,1,NULL,1.79854337460776662828e+09,4102444800.0,'video','stand-in','05bf9fe5497948d5be2ea18667101a47','33333',1.79854337398953270914e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab769f138c469933afce15cffc2a8c3e1ac72f4435','','stand-in','{"prompt": "wait open None", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5ab769f138c469933afce15cffc2a8c3e1ac72f4435", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait open None", "seed": 2, "media_type": "video/mp4", "created_at": 1798543374, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5ab769f138c469933afce15cffc2a8c3e1ac72f4435.source',1800,1,'ef9c73cb8995ba1372720c9f9f3b47d5',1.79854338228592133524e+09,NULL,'video','stand-in','05bf9fe5497948d5be2ea18667101a47','33333',1.79854337424189138412e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5ab93eb5e927588ba41cb5e339b66772ae109cfa4c0','cd3db6e787c1dec909a97757ce324abf','other','{"prompt": "elsewhere cy", "size": "16x16", "seed": 1, "return_stage_metrics": false, "extra_params": {}, "num_frames": 1, "model": "other", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id": "video_18f5b5ab93eb5e927588ba41cb5e339b66772ae109cfa4c0", "object": "video", "status": "completed", "progress": 100, "error": null, "model": "other", "prompt": "elsewhere cy", "seed": 1, "media_type": "video/mp4", "created_at": 1798543374, "completed_at": 1798543374, "expires_at": 1798629774, "remixed_from_video_id": null, "file_name": "video_18f5b5ab93eb5e927588ba41cb5e339b66772ae109cfa4c0.mp4", "inference_time_s": 0.058, "stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 5.0}, "peak_memory_mb": 143.0, "metrics": {"stage_durations": {"core": 0.0001, "vae": 0.0, "queue_wait_ms": 5.0}, "peak_memory_mb": 143.0}, "size": "16x16", "num_frames": 1, "fps": 12.0, "seconds": "1", "duration_s": 0.083}','video_18f5b5ab93eb5e927588ba41cb5e339b66772ae109cfa4c0.b808c46f.mp4',0,1,NULL,1.79854337540047669406e+09,4102444800.0,'video','stand-in','63c1642da84f4ecfb2409b484393dd50','35919',1.79854337477399444582e+09);
INSERT INTO "stagegraph_jobs" VALUES('video_18f5b5aba7513e2a4419a904be4445b4f9a2f70ed8b179a7','cd3db6e787c1dec909a97757ce324abf','other','{"prompt": "wait elsewhere cy", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "other", "size": "16x16", "num_inference_steps": 4, "guidance_scale": 4.0, "source": "video"}','{"id": "video_18f5b5aba7513e2a4419a904be4445b4f9a2f70ed8b179a7", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "other", "prompt": "wait elsewhere cy", "seed": 2, "media_type": "video/mp4", "created_at": 1798543375, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "16x16", "num_frames": 5, "fps": 6.667, "seconds": "1", "duration_s": 0.75}','video_18f5b5aba7513e2a4419a904be4445b4f9a2f70ed8b179a7.source',1800,1,'44b57ac8e0eabafc82045556bc8255c8',1.79854338239005446435e+09,NULL,'video','stand-in','63c1642da84f4ecfb2409b484393dd50','35919',1.7985433750598490238e+09);
CREATE TABLE stagegraph_owners (
	id TEXT NOT NULL, 
	name TEXT, 
	key_hash TEXT, 
	PRIMARY KEY (id)
);
INSERT INTO "stagegraph_owners" VALUES('65243f411266b12bf9ece616b0c13bc0',NULL,'65243f411266b12bf9ece616b0c13bc0');
INSERT INTO "stagegraph_owners" VALUES('54353c18b3a237e011c99b1f3ffd71c5',NULL,'54353c18b3a237e011c99b1f3ffd71c5');
INSERT INTO "stagegraph_owners" VALUES('cd3db6e787c1dec909a97757ce324abf',NULL,'cd3db6e787c1dec909a97757ce324abf');
CREATE TABLE stagegraph_servers (
	id TEXT NOT NULL, 
	address TEXT NOT NULL, 
	checkpoints JSON NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "stagegraph_servers" VALUES('d79c39fc4edc46f7b425a2a4504df794','45781','["stand-in"]');
INSERT INTO "stagegraph_servers" VALUES('05bf9fe5497948d5be2ea18667101a47','33333','["stand-in"]');
INSERT INTO "stagegraph_servers" VALUES('63c1642da84f4ecfb2409b484393dd50','35919','["stand-in"]');
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(2);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
COMMIT;
