/* fi_getinfo, names, and calls that must be refused. */
#include "common.h"
#include <rdma/fi_atomic.h>

static struct fi_info *info;

/* Asks with one hint changed, and leaves the answer in `info`. */
#define ASK(change, status)                                          \
    do {                                                             \
        struct fi_info *hints = hints_for(FI_TAGGED);                \
        hints->change;                                               \
        fi_freeinfo(info);                                           \
        info = NULL;                                                 \
        EQUAL(fi_getinfo(API, NULL, NULL, 0, hints, &info), status); \
        fi_freeinfo(hints);                                          \
    } while (0)

CASE(hints_that_cannot_be_met_find_nothing) {
    const uint64_t caps[] = {FI_HMEM, FI_SOURCE, FI_TRIGGER, FI_COLLECTIVE, FI_FENCE, FI_RMA | FI_RMA_EVENT};
    for (size_t i = 0; i < COUNT(caps); i++) ASK(caps |= caps[i], -FI_ENODATA);
    ASK(caps |= FI_RMA; hints->domain_attr->mr_mode = 0, -FI_ENODATA);
    ASK(ep_attr->type = FI_EP_MSG, -FI_ENODATA);
    ASK(addr_format = FI_SOCKADDR, -FI_ENODATA);
    ASK(tx_attr->inject_size = 16 * KIB + 1, -FI_ENODATA);
    ASK(tx_attr->op_flags = FI_COMMIT_COMPLETE, -FI_ENODATA);
    ASK(tx_attr->msg_order = FI_ORDER_WAR, -FI_ENODATA);
    ASK(rx_attr->iov_limit = 5, -FI_ENODATA);
    ASK(domain_attr->cq_data_size = 9, -FI_ENODATA);
    ASK(domain_attr->data_progress = FI_PROGRESS_AUTO, 0);
    ASK(domain_attr->name = strdup("absent0"), -FI_ENODATA);
}

CASE(the_answer_is_one_entry_with_what_was_asked) {
    ASK(domain_attr->threading = FI_THREAD_SAFE, 0);
    CHECK(!strcmp(info->fabric_attr->prov_name, "seqlane") && !info->next);
    EQUAL(info->domain_attr->threading, FI_THREAD_SAFE);
    EQUAL(info->caps & (FI_TAGGED | FI_MSG | FI_RMA | FI_DIRECTED_RECV), FI_TAGGED);
    CHECK(!info->mode && !info->domain_attr->mr_mode && info->ep_attr->mem_tag_format >> 63);
    ASK(tx_attr->op_flags = FI_DELIVERY_COMPLETE, 0);
    EQUAL(info->tx_attr->op_flags, FI_DELIVERY_COMPLETE);
    ASK(domain_attr->name = strdup("lo"), 0);
    CHECK(!strcmp(info->domain_attr->name, "lo"));

    struct fi_info *hints = hints_for(FI_TAGGED);
    OK(fi_getinfo(API, "127.0.0.1", NULL, FI_SOURCE, hints, &info));
    CHECK(!strcmp(info->domain_attr->name, "lo"));
    EQUAL(fi_getinfo(API, "127.0.0.1", "4000", 0, hints, &info), -FI_ENODATA);
}

/* As MPICH 4 does: it lists with version 0 and no hints, and asks again for the capabilities that it saw. */
CASE(version_zero_lists_all_that_later_versions_get) {
    struct fi_info *listed;
    OK(fi_getinfo(0, NULL, NULL, 0, NULL, &listed));
    CHECK(!strcmp(listed->fabric_attr->prov_name, "seqlane"));
    EQUAL(listed->ep_attr->type, FI_EP_RDM);
    /* It would take atomics too if it saw them, and mix them with its own. */
    EQUAL(listed->caps & (ALL_CAPS | FI_ATOMIC), ALL_CAPS);
    OK(fi_getinfo(FI_VERSION(1, 5), NULL, NULL, 0, hints_for(listed->caps), &info));
    EQUAL(info->caps, listed->caps);
    /* Its error entries are shorter than those that we write. */
    EQUAL(fi_getinfo(FI_VERSION(1, 4), NULL, NULL, 0, NULL, &info), -FI_ENODATA);
}

CASE(an_address_vector_gives_names_back_and_refuses_others) {
    char names[2][FI_NAME_MAX] = {{0}}, text[100];
    fi_addr_t indices[2];
    open_nodes(2, ALL_CAPS, 0);
    OK(fi_av_lookup(a->av, B, names[1], &(size_t){FI_NAME_MAX}));
    CHECK(!memcmp(names[1], b->name, FI_NAME_MAX));
    CHECK(strstr(fi_av_straddr(a->av, b->name, text, &(size_t){sizeof text}), "seqlane://127.0.0.1:"));
    OK(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0));
    EQUAL(fi_tinject(a->ep, out, 1, B, 0), -FI_EINVAL);
    EQUAL(fi_av_insert(a->av, names, 2, indices, 0, NULL), 1);
    CHECK(indices[0] == FI_ADDR_NOTAVAIL && indices[1] == B);
    settle(a, b);
}

CASE(misuse_gets_an_error_code) {
    open_nodes(1, ALL_CAPS, 0);
    struct iovec parts[5] = {{0}};
    struct fid_cq *cq;
    struct fid_ep *ep;
    EQUAL(fi_tinject(a->ep, out, 16 * KIB + 1, A, 0), -FI_EMSGSIZE);
    EQUAL(fi_sendv(a->ep, parts, NULL, 5, A, NULL), -FI_EINVAL);
    EQUAL(fi_recvv(a->ep, parts, NULL, 5, A, NULL), -FI_EINVAL);
    EQUAL(send_with(a, 1, 99, 0, 0, 0), -FI_EINVAL);
    EQUAL(receive_with(a, 1, 99, 0, 0, 0), -FI_EINVAL);
    EQUAL(send_with(a, 1, A, 0, 0, FI_FENCE), -FI_EBADFLAGS);
    EQUAL(receive_with(a, 1, A, 0, 0, FI_DISCARD), -FI_EBADFLAGS);
    EQUAL(receive_with(a, 1, A, 0, 0, FI_MULTI_RECV), -FI_EBADFLAGS);
    EQUAL(fi_inject_atomic(a->ep, out, 1, A, 0, 0, FI_LONG_DOUBLE, FI_SUM), -FI_EOPNOTSUPP);
    EQUAL(fi_av_insertsvc(a->av, "127.0.0.1", "4000", NULL, 0, NULL), -FI_ENOSYS);
    EQUAL(fi_cq_open(a->domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_MUTEX_COND}, &cq, NULL), -FI_ENOSYS);
    EQUAL(fi_close(&a->counter->fid), -FI_EBUSY);
    ASK(caps = ALL_CAPS, 0);
    EQUAL(fi_scalable_ep(a->domain, info, &ep, NULL), -FI_ENOSYS);
    OK(fi_endpoint(a->domain, info, &ep, NULL));
    EQUAL(fi_inject(ep, out, 1, A), -FI_EOPBADSTATE);
    EQUAL(fi_enable(ep), -FI_ENOAV);
    OK(fi_close(&ep->fid));
    EXPECT_NOTHING(a);
}

CASE(a_bad_setting_is_named) {
    struct fid_ep *ep;
    open_nodes(1, ALL_CAPS, 0);
    ASK(caps = ALL_CAPS, 0);
    setenv("SEQLANE_PEER_TIMEOUT", "soon", 1);
    EQUAL(fi_endpoint(a->domain, info, &ep, NULL), -FI_EINVAL);
}

CASE(a_name_of_another_wire_version_is_refused_aloud) {
    open_node(a, ALL_CAPS, 0);
    char older[FI_NAME_MAX];
    memcpy(older, a->name, sizeof older);
    older[0] = 2;
    fi_addr_t index;
    for (int again = 0; again < 2; again++) EQUAL(fi_av_insert(a->av, older, 1, &index, 0, NULL), 0);
    close_node(a);
}
