-- Version 1 of the schema, with two jobs of the API key `golden`. The ended one expires in 2100.
BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL,
	expires_at DOUBLE,
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('video_18f491e0c682d6db5441bb09980b8220be88f6a58a4d17af.5de72e29.mp4',4102444800.0);
INSERT INTO "stagegraph_files" VALUES('video_18f491e0c87e9a5825a95879e1cc1af99e52ac38e1220bc9.source',NULL);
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
INSERT INTO "stagegraph_jobs" VALUES('video_18f491e0c682d6db5441bb09980b8220be88f6a58a4d17af','55dbba7bda681f34c98b71b88121743f','stand-in','{"prompt": "a boat", "size": "16x16", "num_frames": 1, "seed": 1, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "num_inference_steps": 4, "guidance_scale": 4.0, "fps": 12}','{"id":"video_18f491e0c682d6db5441bb09980b8220be88f6a58a4d17af","object":"video","status":"completed","progress":100,"error":null,"model":"stand-in","prompt":"a boat","seed":1,"media_type":"video/mp4","created_at":1798222545,"completed_at":1798222545,"expires_at":4102444800,"remixed_from_video_id":null,"file_name":"video_18f491e0c682d6db5441bb09980b8220be88f6a58a4d17af.mp4","inference_time_s":0.01,"stage_durations":{"core":0.0001,"vae":0.0,"queue_wait_ms":0.1},"peak_memory_mb":150.0,"metrics":{"stage_durations":{"core":0.0001,"vae":0.0,"queue_wait_ms":0.1},"peak_memory_mb":150.0},"size":"16x16","num_frames":1,"fps":12.0,"seconds":"1","duration_s":0.083}','video_18f491e0c682d6db5441bb09980b8220be88f6a58a4d17af.5de72e29.mp4',0,1,NULL,0.0,4102444800.0);
INSERT INTO "stagegraph_jobs" VALUES('video_18f491e0c87e9a5825a95879e1cc1af99e52ac38e1220bc9','55dbba7bda681f34c98b71b88121743f','stand-in','{"prompt": "wait", "seed": 2, "return_stage_metrics": false, "extra_params": {}, "model": "stand-in", "size": "48x32", "num_inference_steps": 4, "guidance_scale": 4.0, "num_frames": 9, "fps": 12, "source": "image"}','{"id": "video_18f491e0c87e9a5825a95879e1cc1af99e52ac38e1220bc9", "object": "video", "status": "in_progress", "progress": 90, "error": null, "model": "stand-in", "prompt": "wait", "seed": 2, "media_type": "video/mp4", "created_at": 1798222545, "completed_at": null, "expires_at": null, "remixed_from_video_id": null, "file_name": null, "inference_time_s": null, "stage_durations": {}, "peak_memory_mb": 0.0, "metrics": null, "size": "48x32", "num_frames": 9, "fps": 12, "seconds": "1", "duration_s": 0.75}','video_18f491e0c87e9a5825a95879e1cc1af99e52ac38e1220bc9.source',139,1,'8c41b8ae365eff67b12fa550f3d972a1',0.0,NULL);
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(1);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
COMMIT;
