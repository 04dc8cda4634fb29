"""Numbers to tables, equations and plots."""
