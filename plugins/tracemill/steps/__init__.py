"""The steps of a run, in the order that `pipeline` calls them. `run` has the contract that they share."""
