/*
 * full_disk.c
 *	  A library for LD_PRELOAD that gives a server a full disk, with no need for rights or mounts.
 *
 * While there is a file "data.full" or "wal.full" beside the data directory, no file of that kind
 * can grow.  What a file already has can still be overwritten.  The server's log is not affected.
 */
#define _GNU_SOURCE

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define CURRENT_OFFSET (-1)

static __typeof__(write) *real_write;
static __typeof__(pwrite) *real_pwrite;
static __typeof__(pwritev) *real_pwritev;
static __typeof__(posix_fallocate) *real_posix_fallocate;

/* Not at first use, which may be in a signal handler. */
__attribute__((constructor)) static void
find_real_functions(void)
{
	real_write = dlsym(RTLD_NEXT, "write");
	real_pwrite = dlsym(RTLD_NEXT, "pwrite");
	real_pwritev = dlsym(RTLD_NEXT, "pwritev");
	real_posix_fallocate = dlsym(RTLD_NEXT, "posix_fallocate");
}

static bool
would_grow(int fd, off_t offset, size_t size)
{
	struct stat status;

	if (offset == CURRENT_OFFSET)
		offset = lseek(fd, 0, SEEK_CUR);
	return fstat(fd, &status) == 0 && S_ISREG(status.st_mode) &&
		   offset + (off_t) size > status.st_size;
}

/* A server's processes run in its data directory. */
static bool
is_on_full_disk(int fd)
{
	bool is_data_full = access("../data.full", F_OK) == 0;
	bool is_wal_full = access("../wal.full", F_OK) == 0;
	char link[64];
	char path[PATH_MAX] = "";
	char home[PATH_MAX];

	if (!is_data_full && !is_wal_full)
		return false;
	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	if (readlink(link, path, sizeof(path) - 1) < 0 || getcwd(home, sizeof(home)) == NULL ||
		strstr(path, home) != path)
		return false;
	return strstr(path, "/pg_wal/") != NULL ? is_wal_full : is_data_full;
}

static bool
is_refused(int fd, off_t offset, size_t size)
{
	int saved_errno = errno;
	bool refuses = is_on_full_disk(fd) && would_grow(fd, offset, size);

	errno = refuses ? ENOSPC : saved_errno;
	return refuses;
}

ssize_t
write(int fd, const void *data, size_t size)
{
	return is_refused(fd, CURRENT_OFFSET, size) ? -1 : real_write(fd, data, size);
}

ssize_t
pwrite(int fd, const void *data, size_t size, off_t offset)
{
	return is_refused(fd, offset, size) ? -1 : real_pwrite(fd, data, size, offset);
}

ssize_t
pwritev(int fd, const struct iovec *parts, int count, off_t offset)
{
	size_t size = 0;

	for (int i = 0; i < count; i++)
		size += parts[i].iov_len;
	return is_refused(fd, offset, size) ? -1 : real_pwritev(fd, parts, count, offset);
}

int
posix_fallocate(int fd, off_t offset, off_t size)
{
	return is_refused(fd, offset, size) ? ENOSPC : real_posix_fallocate(fd, offset, size);
}
