# What conda-forge's own pinning gives a recipe that is built there.
c_compiler: [gcc]
c_compiler_version: ["14"]
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
rust_compiler: [rust]
