/* refusing LEVEL OPTION ERRNO PROGRAM...: runs the program on a kernel that refuses to set that socket option, as
 * sandboxes do. -1 stands for any level or option. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS_EQUAL_SKIP(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, (value) < 0 ? 0 : count)

int main(int argc, char **argv) {
    if (argc < 5) return 2;
    int level = atoi(argv[1]), option = atoi(argv[2]);
    struct sock_filter steps[] = {
        LOAD(nr),      UNLESS_EQUAL_SKIP(SYS_setsockopt, 5),
        LOAD(args[1]), UNLESS_EQUAL_SKIP(level, 3),
        LOAD(args[2]), UNLESS_EQUAL_SKIP(option, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | atoi(argv[3])),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        execv(argv[4], argv + 4);
    perror("refusing");
    return 1;
}
