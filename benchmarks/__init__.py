"""Speed beside stock webdataset and other peers, as ratios measured in one run."""
