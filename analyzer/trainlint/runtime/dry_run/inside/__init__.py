"""What runs in each rank, in the job's own interpreter. It cannot import the rest of trainlint."""
