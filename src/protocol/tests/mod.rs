//! Tests of parts and of single calls. The protocol as a whole is tested in the simulator.

mod calls;
mod records;
