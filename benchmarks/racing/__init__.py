"""The workloads and solver adapters of race.py."""
