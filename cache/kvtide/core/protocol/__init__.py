"""What the coordinator, the ranks and the host tiers say to each other.

Each pair talks over one ordered stream. A process's incarnation is its start time in nanoseconds, and the handles,
tickets and op ids that it makes count up from there, so none of them is ever taken for one of an earlier process.
"""
