//! Runs a plan made by stratac.
