"""Pure functions with no I/O: bucket tables, schedules, crops and dealing."""
