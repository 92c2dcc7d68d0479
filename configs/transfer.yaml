# hsinet transfer
outliers: refuse  # slips among the standards, such as a dead scan; drop leaves them out, keep uses them
