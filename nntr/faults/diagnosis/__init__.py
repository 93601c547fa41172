"""Find the faults that reproduce a failing candidate. `causes.diagnose` is the way in."""
