//! Bindings to libfabric's headers.
