BEGIN TRANSACTION;
CREATE TABLE stagegraph_files (
	name TEXT NOT NULL, 
	expires_at DOUBLE, 
	PRIMARY KEY (name)
);
INSERT INTO "stagegraph_files" VALUES('F9EEM_L_c7RquoXq4I5YZMqQaThJccjq.png',4102444800.0);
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
CREATE TABLE stagegraph_version (
	version INTEGER NOT NULL
);
INSERT INTO "stagegraph_version" VALUES(1);
CREATE INDEX ix_stagegraph_files_expires_at ON stagegraph_files (expires_at);
CREATE INDEX ix_stagegraph_jobs_expires_at ON stagegraph_jobs (expires_at);
CREATE INDEX stagegraph_jobs_by_owner ON stagegraph_jobs (owner, id);
COMMIT;
