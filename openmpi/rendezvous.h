#pragma once

#include "module.h"

/* Stands for any receive buffer, and so marks the gets that are ob1's. */
extern handle_t btl_seqlane_receive_handle;

void btl_seqlane_rendezvous_init(void);
void btl_seqlane_rendezvous_decide(void);
bool btl_seqlane_offer(endpoint_t *endpoint, void *base, size_t size, uint64_t *key);
int btl_seqlane_get_message(endpoint_t *endpoint, void *destination, uint64_t remote_address, const handle_t *remote,
                            size_t size, mca_btl_base_rdma_completion_fn_t callback, void *context, void *record);
