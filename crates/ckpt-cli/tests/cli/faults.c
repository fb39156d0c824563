// Preloaded into ckpt, this makes the FAULT_AT-th call that changes the disk go wrong.
//
// FAULT=kill ends the process there, after half of a write. FAULT=full fails that call, and from
// then on every one that needs new room. FAULT=stop suspends the process there. FAULT=renames
// counts only renames, and fails them from that one on. The call's name is written to the file
// FAULT_LOG.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static atomic_long calls;

static int is(const char *fault) { return strcmp(getenv("FAULT"), fault) == 0; }

static int fails(const char *name, int needs_room, int fd, const void *bytes, size_t len, off64_t offset) {
    if (is("renames") && strcmp(name, "rename") != 0) return 0;
    long past = ++calls - atol(getenv("FAULT_AT"));
    if (past == 0) {
        int log = open(getenv("FAULT_LOG"), O_WRONLY | O_CREAT, 0600);
        REAL(pwrite64)(log, name, strlen(name), 0);
        close(log);
        if (is("stop")) return raise(SIGSTOP);
        if (bytes) REAL(pwrite64)(fd, bytes, len / 2, offset);
        if (is("kill")) raise(SIGKILL);
    }
    errno = is("full") ? ENOSPC : EIO;
    return is("renames") ? past >= 0 : is("full") && (past == 0 || (past > 0 && needs_room));
}

static int grows(int fd, off64_t end) {
    struct stat64 file;
    return fstat64(fd, &file) == 0 && end > file.st_size;
}

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t offset) {
    return fails("write", grows(fd, offset + len), fd, bytes, len, offset) ? -1 : REAL(pwrite64)(fd, bytes, len, offset);
}

ssize_t copy_file_range(int from, off64_t *from_offset, int to, off64_t *to_offset, size_t len, unsigned flags) {
    return fails("write", 1, 0, 0, 0, 0) ? -1 : REAL(copy_file_range)(from, from_offset, to, to_offset, len, flags);
}

int ftruncate64(int fd, off64_t len) { return fails("truncate", grows(fd, len), 0, 0, 0, 0) ? -1 : REAL(ftruncate64)(fd, len); }

int fsync(int fd) { return fails("sync", 0, 0, 0, 0, 0) ? -1 : 0; }

int rename(const char *from, const char *to) { return fails("rename", 0, 0, 0, 0, 0) ? -1 : REAL(rename)(from, to); }

int unlink(const char *path) { return fails("unlink", 0, 0, 0, 0, 0) ? -1 : REAL(unlink)(path); }
