"""Errors, parallel jobs, progress, atomic writes, the record registry and type predicates."""
