"""From an original's options to a config file. Each system has its own tables, and nothing here names one."""
