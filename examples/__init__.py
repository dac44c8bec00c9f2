"""Small models on real data, each run by one config."""
