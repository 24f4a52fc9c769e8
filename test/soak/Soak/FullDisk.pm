# Full disks for the test servers, by way of full_disk.c.
package Soak::FullDisk;

use strict;
use warnings FATAL => 'all';

use Carp;
use Exporter 'import';
use PostgreSQL::Test::Utils;

our @EXPORT = qw(allow_full_disks fill_disk free_disk);

# This must come before the servers are started.
sub allow_full_disks
{
	my $library = PostgreSQL::Test::Utils::tempdir . '/full_disk.so';

	system_or_bail(qw(gcc -Wall -shared -fPIC test/soak/full_disk.c -ldl -o), $library);
	## no critic (RequireLocalizedPunctuationVars)
	$ENV{LD_PRELOAD} = join ' ', $ENV{LD_PRELOAD} // (), $library;
	return;
}

# DISK is 'data' or 'wal'.
sub fill_disk
{
	my ($node, $disk) = @_;
	return append_to_file($node->basedir . "/$disk.full", '');
}

sub free_disk
{
	my ($node, $disk) = @_;
	return unlink($node->basedir . "/$disk.full") || croak "could not free the disk: $!";
}

1;
