"""Run storage on disk or in S3: schema, readers, and one writer at a time."""
