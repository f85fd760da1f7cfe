//! Linux guests that run one measured job, and what L1 can do to them.
