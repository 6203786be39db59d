"""The warm model: requests in, results out. Internal to warmbatch; it knows no job, queue or bucket."""
