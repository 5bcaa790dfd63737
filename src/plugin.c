/* The one symbol that libfabric looks for in a plug-in. It is defined here, not in Rust, so that
 * libseqlane.so and the Open MPI component do not export it too. */

struct fi_provider;

struct fi_provider *seqlane_fi_provider(void);

__attribute__((visibility("default"))) struct fi_provider *fi_prov_ini(void)
{
    return seqlane_fi_provider();
}
