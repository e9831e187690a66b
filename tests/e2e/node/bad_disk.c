// Preloaded into a node. Every sync of its log fails while a file called `fail` is in its working folder,
// and waits while one called `hang` is.
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int fdatasync(int file) {
    while (access("hang", F_OK) == 0) {
        usleep(10000);
    }
    if (access("fail", F_OK) == 0) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_fdatasync, file);
}
