"""Run folders, and what can be done with the model in one."""
