/* The functions and variables that we look up in Open MPI. base.h gives this folder's rules.
 *
 * Each becomes a pointer of ours with the same name, which is NULL in a series that it is not for.
 * The includer defines SYMBOL(first major version, last major version, name, type). */

/* These few are the same in every release, and serve even where we stay off. */
SYMBOL(0, UINT_MAX, mca_base_var_deregister, int(int))
SYMBOL(0, UINT_MAX, mca_base_var_find_by_name, int(const char *, int *))
SYMBOL(0, UINT_MAX, mca_base_var_get_value, int(int, const void *, mca_base_var_source_t *, const char **))
SYMBOL(0, UINT_MAX, mca_base_var_register,
       int(const char *, const char *, const char *, const char *, const char *, mca_base_var_type_t,
           mca_base_var_enum_t *, int, mca_base_var_flag_t, mca_base_var_info_lvl_t, mca_base_var_scope_t, void *))
SYMBOL(0, UINT_MAX, ompi_mpi_state, int32_t)

SYMBOL(4, 6, mca_base_component_list_item_t_class, opal_class_t)
SYMBOL(4, 6, mca_base_component_pvar_register,
       int(const mca_base_component_t *, const char *, const char *, mca_base_var_info_lvl_t, int, mca_base_var_type_t,
           mca_base_var_enum_t *, int, mca_base_pvar_flag_t, mca_base_get_value_fn_t, mca_base_set_value_fn_t,
           mca_base_notify_fn_t, void *))
SYMBOL(4, 6, mca_base_component_var_register,
       int(const mca_base_component_t *, const char *, const char *, mca_base_var_type_t, mca_base_var_enum_t *, int,
           mca_base_var_flag_t, mca_base_var_info_lvl_t, mca_base_var_scope_t, void *))
SYMBOL(4, 6, mca_base_pvar_t_class, opal_class_t)
SYMBOL(4, 6, mca_btl_base_active_message_trigger, mca_btl_active_message_callback_t[MCA_BTL_TAG_MAX])
SYMBOL(4, 6, mca_btl_base_descriptor_t_class, opal_class_t)
SYMBOL(4, 6, mca_btl_base_dump, void(mca_btl_base_module_t *, endpoint_t *, int))
SYMBOL(4, 6, mca_btl_base_modules_initialized, opal_list_t)
SYMBOL(4, 6, mca_btl_base_param_register, int(mca_base_component_t *, mca_btl_base_module_t *))
SYMBOL(4, 6, mca_btl_base_selected_module_t_class, opal_class_t)
SYMBOL(4, 6, ompi_async_mpi_finalize, bool)
SYMBOL(4, 6, opal_argv_append_unique_nosize, int(char ***, const char *, bool))
SYMBOL(4, 6, opal_argv_free, void(char **))
SYMBOL(4, 6, opal_argv_join, char *(char **, int))
SYMBOL(4, 6, opal_argv_split, char **(const char *, int))
SYMBOL(4, 6, opal_bitmap_set_bit, int(opal_bitmap_t *, int))
SYMBOL(4, 6, opal_btl_base_framework, mca_base_framework_t)
SYMBOL(4, 6, opal_class_initialize, void(opal_class_t *))
SYMBOL(4, 6, opal_convertor_create, opal_convertor_t *(int32_t, int32_t))
SYMBOL(4, 6, opal_convertor_pack, int32_t(opal_convertor_t *, struct iovec *, uint32_t *, size_t *))
SYMBOL(4, 6, opal_convertor_prepare_for_send, int32_t(opal_convertor_t *, const opal_datatype_t *, size_t, const void *))
SYMBOL(4, 6, opal_convertor_t_class, opal_class_t)
SYMBOL(4, 6, opal_datatype_int4, const opal_datatype_t)
SYMBOL(4, 6, opal_hash_table_get_value_uint64, int(opal_hash_table_t *, uint64_t, void **))
SYMBOL(4, 6, opal_hash_table_init, int(opal_hash_table_t *, size_t))
SYMBOL(4, 6, opal_hash_table_remove_value_uint64, int(opal_hash_table_t *, uint64_t))
SYMBOL(4, 6, opal_hash_table_set_value_uint64, int(opal_hash_table_t *, uint64_t, void *))
SYMBOL(4, 6, opal_hash_table_t_class, opal_class_t)
SYMBOL(4, 6, opal_list_t_class, opal_class_t)
SYMBOL(4, 6, opal_object_t_class, opal_class_t)
SYMBOL(4, 6, opal_proc_local_get, opal_proc_t *(void))
SYMBOL(4, 6, opal_proc_t_class, opal_class_t)
SYMBOL(4, 6, opal_progress_register, int(int (*)(void)))
SYMBOL(4, 6, opal_uses_threads, bool)

SYMBOL(4, 4, opal_pmix, opal_pmix_base_module_t)

SYMBOL(5, 6, PMIx_Get, int(const pmix_proc_t *, const char *, const pmix_info_t *, size_t, pmix_value_t **))
SYMBOL(5, 6, PMIx_Put, int(uint8_t, const char *, pmix_value_t *))
SYMBOL(5, 6, opal_pmix_convert_jobid, int(char *, uint32_t))
SYMBOL(5, 5, opal_accelerator_v5, opal_accelerator_base_module_t_v5)
SYMBOL(6, 6, opal_accelerator_v6, opal_accelerator_base_module_t_v6)

/* For a process with a key. */
SYMBOL(4, 6, mca_base_component_unload, void(const mca_base_component_t *, int))
SYMBOL(4, 6, mca_base_framework_components_open, int(mca_base_framework_t *, mca_base_open_flag_t))
SYMBOL(4, 6, mca_pml, mca_pml_base_module_t)
SYMBOL(4, 6, ompi_coll_base_framework, mca_base_framework_t)
SYMBOL(4, 6, ompi_osc_base_framework, mca_base_framework_t)
SYMBOL(4, 6, ompi_pml_base_framework, mca_base_framework_t)
SYMBOL(4, 4, ompi_proc_for_name, opal_proc_t *(opal_process_name_t))
SYMBOL(4, 6, ompi_proc_world_size, int(void))
SYMBOL(4, 4, opal_get_proc_hostname, char *(const opal_proc_t *))
SYMBOL(5, 6, PMIx_Job_control, int(const pmix_proc_t *, size_t, const pmix_info_t *, size_t, pmix_info_t **, size_t *))
SYMBOL(5, 6, ompi_part_base_framework, mca_base_framework_t)

/* For the mends to windows. */
SYMBOL(4, 5, PMPI_Allgather, int(const void *, int, MPI_Datatype, void *, int, MPI_Datatype, MPI_Comm))
SYMBOL(4, 5, PMPI_Bcast, int(void *, int, MPI_Datatype, int, MPI_Comm))
SYMBOL(4, 5, PMPI_Comm_free, int(MPI_Comm *))
SYMBOL(4, 5, PMPI_Comm_group, int(MPI_Comm, MPI_Group *))
SYMBOL(4, 5, PMPI_Comm_rank, int(MPI_Comm, int *))
SYMBOL(4, 5, PMPI_Comm_size, int(MPI_Comm, int *))
SYMBOL(4, 5, PMPI_Comm_split_type, int(MPI_Comm, int, int, MPI_Info, MPI_Comm *))
SYMBOL(4, 5, PMPI_Group_free, int(MPI_Group *))
SYMBOL(4, 5, ompi_group_have_remote_peers, bool(MPI_Group))
SYMBOL(4, 5, ompi_mpi_byte, struct ompi_predefined_datatype_t)
SYMBOL(4, 5, ompi_mpi_info_null, struct ompi_predefined_info_t)
SYMBOL(4, 5, ompi_mpi_int, struct ompi_predefined_datatype_t)
SYMBOL(4, 5, opal_info_dup, int(opal_info_t *, opal_info_t **))
SYMBOL(4, 5, opal_info_set, int(opal_info_t *, const char *, const char *))
SYMBOL(4, 5, opal_info_t_class, opal_class_t)
