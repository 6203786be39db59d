"""Images in rows: how a row names one, which ones it may name, and what is a usable one."""
