# Data directories for new servers. Copying one takes a tenth of the time of initdb.
package Replicate::Template;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Fcntl qw(LOCK_EX);
use PostgreSQL::Test::Utils;
use Time::HiRes qw(gettimeofday);

our @EXPORT_OK = qw(init_from_template);

# Does what the init() of a node does. The first node of a run becomes the template.
sub init_from_template
{
	my ($node) = @_;
	my $template = "$PostgreSQL::Test::Utils::tmp_check/template";

	open my $lock, '>', "$template.lock" or die "could not open $template.lock: $!";
	flock $lock, LOCK_EX or die "could not lock $template.lock: $!";
	return _create_template($node, $template) unless -d $template;
	close $lock;

	mkdir $_ for $node->backup_dir, $node->archive_dir;
	system_or_bail('cp', '-a', $template, $node->data_dir);
	_renew_identifier($node->data_dir);
	return $node->append_conf('postgresql.conf',
		sprintf "port = %d\nunix_socket_directories = '%s'",
		$node->port, $node->host);
}

sub _create_template
{
	my ($node, $template) = @_;

	$node->init(extra => [ '--encoding=UTF8', '--no-locale' ]);
	system_or_bail('cp', '-aT', $node->data_dir, "$template.new");
	unlink grep { -f } glob "$template.new/pg_wal/*";
	return rename("$template.new", $template) || die "could not create $template: $!";
}

# Servers are told apart by the system identifier, which opens the control file, and is made here
# as initdb makes it. pg_resetwal then mends the file's checksum, and begins WAL that matches.
sub _renew_identifier
{
	my ($data) = @_;
	my ($seconds, $microseconds) = gettimeofday;

	open my $control, '+<:raw', "$data/global/pg_control" or die "could not open pg_control: $!";
	print {$control} pack 'Q', $seconds << 32 | $microseconds << 12 | $$ & 0xFFF;
	close $control or die "could not write pg_control: $!";
	return system_or_bail('pg_resetwal', '--force', $data);
}

1;
