"""Study designs and their reports. This package does not depend on Ray."""
