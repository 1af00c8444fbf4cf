"""The parts of the nightly loop: days, checks, the gate, the lineage and the report."""
