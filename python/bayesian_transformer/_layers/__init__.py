"""What a Bayesian layer computes. The ops that it calls decide how, on each device."""
