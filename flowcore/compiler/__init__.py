"""Pure functions from a program to a plan: simplify, partition, lower, schedule, place in memory."""
