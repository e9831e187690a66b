// Preloaded into a node: every sync of its log fails once a file called `fail` is in its working folder.
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int file) {
    if (access("fail", F_OK) == 0) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fdatasync, file);
}
