"""The traced driver: trace, plan, partition, schedule, run."""
