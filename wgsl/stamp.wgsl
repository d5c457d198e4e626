// Ends every submission. A driver can abort work without a word; the host then finds this count short.

#import lib/results

@compute @workgroup_size(1)
fn main() {
    results.submissions++;
}
