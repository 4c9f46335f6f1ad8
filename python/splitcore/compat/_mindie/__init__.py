"""The sparse attention of MindIE-SD, which `splitcore.compat.mindiesd` exports."""
