"""The bodies of OpenAI's requests. A Batch file holds them, and a table's options are checked as one."""
