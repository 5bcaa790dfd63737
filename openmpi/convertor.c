#include "convertor.h"

bool btl_seqlane_can_read_convertors(void) {
    int32_t data[5] = {0}, first[2];
    struct iovec space = {first, sizeof first};
    uint32_t parts = 1;
    size_t size = sizeof first;
    opal_convertor_t *convertor = opal_convertor_create(opal_proc_local_get()->proc_arch, 0);
    if (!convertor) return false;
    opal_convertor_prepare_for_send(convertor, opal_datatype_int4, COUNT(data), data);
    opal_convertor_pack(convertor, &space, &parts, &size);
    bool is_right = CONVERTOR_FIELD(convertor, pDesc) == opal_datatype_int4 &&
                    CONVERTOR_FIELD(convertor, count) == COUNT(data) &&
                    CONVERTOR_FIELD(convertor, local_size) == sizeof data && is_readable_in_place(convertor) &&
                    next_byte_of(convertor) == &data[COUNT(first)];
    release_object(convertor);
    return is_right;
}
