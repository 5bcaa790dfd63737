//! seqlane carries tagged fragments reliably over datagrams. Its interface is `include/seqlane.h`.
