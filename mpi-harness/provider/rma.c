/* Remote reads and writes. */
#include "common.h"

enum { ACCESS = 1 };

static struct fid_mr *expose(char *memory, size_t size, uint64_t access) {
    struct fid_mr *region;
    OK(fi_mr_reg(b->domain, memory, size, access, 0, 0, 0, &region, NULL));
    EQUAL(fi_mr_enable(region), -FI_EOPBADSTATE);
    EQUAL(fi_mr_bind(region, &b->counter->fid, 0), -FI_ENOSYS);
    OK(fi_mr_bind(region, &b->ep->fid, 0));
    OK(fi_mr_enable(region));
    return region;
}

/* The target never polls. */
static void await(uint64_t kind) {
    EQUAL(fi_cq_sread(a->cq, &got, 1, NULL, 10000), 1);
    CHECK(got.op_context == ID(ACCESS) && got.flags == (FI_RMA | kind));
}

CASE(each_form_of_read_and_write_moves_its_bytes) {
    open_nodes(2, ALL_CAPS, 0);
    struct fid_mr *source = expose(out, MIB, FI_REMOTE_READ), *sink = expose(in, MIB, FI_REMOTE_WRITE);
    EACH_SIZE(size) for (int form = 0; form < 6; form++) {
        bool writes = form >= 3;
        char *own = writes ? out : in;
        uint64_t key = fi_mr_key(writes ? sink : source);
        struct iovec local[] = {{own, size / 3}, {own + size / 3, size - size / 3}};
        struct fi_rma_iov remote[] = {{0, size / 2, key}, {size / 2, size - size / 2, key}};
        struct fi_msg_rma message = {local, NULL, 2, B, remote, 2, ID(ACCESS), 0};
        refill();
        if (form == 0) OK(fi_read(a->ep, in, size, NULL, B, 0, key, ID(ACCESS)));
        if (form == 1) OK(fi_readv(a->ep, local, NULL, 2, B, 0, key, ID(ACCESS)));
        if (form == 2) OK(fi_readmsg(a->ep, &message, 0));
        if (form == 3) OK(fi_write(a->ep, out, size, NULL, B, 0, key, ID(ACCESS)));
        if (form == 4) OK(fi_writev(a->ep, local, NULL, 2, B, 0, key, ID(ACCESS)));
        if (form == 5) OK(fi_writemsg(a->ep, &message, FI_DELIVERY_COMPLETE));
        await(writes ? FI_WRITE : FI_READ);
        ARRIVED(size);
    }

    refill();
    uint64_t count = fi_cntr_read(a->counter);
    for (size_t at = 0; at < MIB; at += 16 * KIB, count++) {
        char *copy = memcpy(out + MIB, out + at, 16 * KIB);
        OK(fi_inject_write(a->ep, copy, 16 * KIB, B, at, fi_mr_key(sink)));
    }
    OK(fi_cntr_wait(a->counter, count, 10000));
    ARRIVED(MIB);
    EXPECT_NOTHING(a);
    EQUAL(fi_close(&b->ep->fid), -FI_EBUSY);
    OK(fi_close(&source->fid) || fi_close(&sink->fid));
}

CASE(a_write_with_data_tells_the_target_unless_it_is_refused) {
    open_nodes(2, ALL_CAPS, 0);
    struct fid_mr *sink = expose(in, MIB, FI_REMOTE_WRITE);
    OK(fi_inject_writedata(a->ep, out, 9, 1, B, MIB, fi_mr_key(sink)));
    EXPECT(a, 0, FI_EACCES);
    OK(fi_writedata(a->ep, out, MIB, NULL, 2, B, 0, fi_mr_key(sink), ID(ACCESS)));
    EXPECT(b, 0, 0);
    CHECK(got.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && got.data == 2 && got.len == MIB);
    ARRIVED(MIB);
    await(FI_WRITE);
    OK(fi_close(&sink->fid));
}

CASE(an_access_outside_the_rights_or_the_bounds_touches_nothing) {
    open_nodes(2, ALL_CAPS, 0);
    struct fid_mr *region = expose(in, 100, FI_REMOTE_WRITE);
    uint64_t key = fi_mr_key(region);
    const struct fi_rma_iov refused[] = {{0, 101, key}, {100, 1, key}, {~0ull, 2, key}, {0, 1, key + 1}};
    for (size_t i = 0; i < COUNT(refused); i++) {
        OK(fi_write(a->ep, out, refused[i].len, NULL, B, refused[i].addr, refused[i].key, ID(ACCESS)));
        EXPECT(a, ACCESS, FI_EACCES);
    }
    OK(fi_read(a->ep, out, 1, NULL, B, 0, key, ID(ACCESS)));
    EXPECT(a, ACCESS, FI_EACCES);
    OK(fi_close(&region->fid));
    OK(fi_write(a->ep, out, 1, NULL, B, 0, key, ID(ACCESS)));
    EXPECT(a, ACCESS, FI_EACCES);
    CHECK(!memcmp(in, (char[101]){0}, 101));
}

CASE(without_fi_mr_endpoint_a_region_needs_no_binding) {
    const int least = FI_MR_PROV_KEY | FI_MR_ALLOCATED, modes[] = {least | FI_MR_VIRT_ADDR, FI_MR_BASIC, least};
    for (size_t i = 0; i < COUNT(modes); i++) {
        struct fid_mr *region;
        mr_mode = modes[i];
        open_nodes(2, ALL_CAPS, 0);
        EQUAL(b->info->domain_attr->mr_mode, mr_mode);
        OK(fi_mr_reg(b->domain, in, MIB, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
        const uint64_t key = fi_mr_key(region), base = mr_mode == least ? 0 : (uintptr_t)in;
        OK(fi_write(a->ep, out, MIB, NULL, B, base, key, ID(ACCESS)));
        await(FI_WRITE);
        ARRIVED(MIB);
        OK(fi_read(a->ep, out + MIB, MIB - 7, NULL, B, base + 7, key, ID(ACCESS)));
        await(FI_READ);
        CHECK(!memcmp(out + MIB, out + 7, MIB - 7));
        refill();
        const uint64_t outside[] = {base - 1, base + MIB - 1, base ? 0 : (uintptr_t)in};
        for (size_t at = 0; at < COUNT(outside); at++) {
            OK(fi_write(a->ep, out, 2, NULL, B, outside[at], key, ID(ACCESS)));
            EXPECT(a, ACCESS, FI_EACCES);
        }
        OK(fi_close(&region->fid));
        OK(fi_write(a->ep, out, 2, NULL, B, base, key, ID(ACCESS)));
        EXPECT(a, ACCESS, FI_EACCES);
        CHECK(!in[0] && !in[MIB - 1]);
        close_node(a), close_node(b);
    }
}

CASE(every_endpoint_of_the_domain_serves_such_a_region) {
    struct fid_mr *early, *late;
    struct fid_ep *second;
    mr_mode = FI_MR_PROV_KEY | FI_MR_ALLOCATED;
    open_nodes(2, ALL_CAPS, 0);
    OK(fi_mr_reg(b->domain, in, 50, FI_REMOTE_WRITE, 0, 0, 0, &early, NULL));
    OK(fi_endpoint(b->domain, b->info, &second, NULL));
    OK(fi_ep_bind(second, &b->av->fid, 0) || fi_ep_bind(second, &b->cq->fid, FI_SEND | FI_RECV) || fi_enable(second));
    OK(fi_getname(&second->fid, c->name, &(size_t){sizeof c->name}));
    introduce(a, c);
    OK(fi_mr_reg(b->domain, in + 50, 50, FI_REMOTE_WRITE, 0, 0, 0, &late, NULL));
    for (fi_addr_t to = B; to <= C; to++) {
        refill();
        for (int half = 0; half < 2; half++) {
            OK(fi_write(a->ep, out + 50 * half, 50, NULL, to, 0, fi_mr_key(half ? late : early), ID(ACCESS)));
            await(FI_WRITE);
        }
        ARRIVED(100);
    }
    const uint64_t closed = fi_mr_key(early);
    OK(fi_close(&early->fid));
    OK(fi_write(a->ep, out, 1, NULL, C, 0, closed, ID(ACCESS)));
    EXPECT(a, ACCESS, FI_EACCES);
    OK(fi_close(&second->fid));
    OK(fi_write(a->ep, out, 1, NULL, B, 0, fi_mr_key(late), ID(ACCESS)));
    await(FI_WRITE);
    OK(fi_close(&late->fid));
}
