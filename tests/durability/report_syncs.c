/* Loaded with LD_PRELOAD, this pauses each fsync and fdatasync until the recorder has looked at the disk. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

static void report(int descriptor) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", getenv("SYNC_RECORDER"));
    int recorder = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connect(recorder, (struct sockaddr *)&address, sizeof address) != 0) {
        perror("The sync recorder cannot be reached");
        abort();
    }
    dprintf(recorder, "%d %d", getpid(), descriptor);
    char unused;
    while (read(recorder, &unused, 1) < 0 && errno == EINTR) {
        /* The recorder closes the connection when it is done. */
    }
    close(recorder);
}

int fsync(int descriptor) {
    report(descriptor);
    return syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    report(descriptor);
    return syscall(SYS_fdatasync, descriptor);
}
