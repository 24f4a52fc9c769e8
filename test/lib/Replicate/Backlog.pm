# Building up a backlog on subscription "s", and looking at it.
package Replicate::Backlog;

use strict;
use warnings FATAL => 'all';

use Exporter 'import';
use Replicate::Wait qw(wait_until);

our @EXPORT = qw(enqueue pending $BULK_ROWS bulk_load block_bulk_load);

# Commits each script as one transaction, and returns their LSNs. Delivery must be held up.
sub enqueue
{
	my ($pub, @scripts) = @_;
	my @lsns;

	for my $script (@scripts)
	{
		my $xid = $pub->sql("BEGIN; SELECT pg_current_xact_id(); $script; COMMIT");
		my $query = "SELECT lsn FROM replicate.pending_transactions('s') WHERE xid = '$xid'";

		push @lsns, wait_until("the queue to have: $script", sub { $pub->sql($query) });
	}
	return @lsns;
}

sub pending
{
	my ($pub, $columns) = @_;
	return $pub->sql("SELECT $columns FROM replicate.pending_transactions('s')");
}

our $BULK_ROWS = 25_000;

# Fills a table of (id, text) with more than two batches of delivery, all in line.
sub bulk_load
{
	my ($table) = @_;

	return sprintf
	  'INSERT INTO %s SELECT g, repeat(md5(g::text), 32) FROM generate_series(1, %d) g',
	  $table, $BULK_ROWS;
}

# Returns a session for which the last row of such a load waits.
sub block_bulk_load
{
	my ($sub, $table) = @_;
	return $sub->session(sprintf 'BEGIN; INSERT INTO %s VALUES (%d)', $table, $BULK_ROWS);
}

1;
