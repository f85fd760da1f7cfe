//! What users stored with a release still opens and runs.
